"""From a Result to the platform's dict, a page or a file."""
