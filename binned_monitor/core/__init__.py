"""Arrays, the calendar, errors, names and formatting, which every other package uses."""
