"""Scripts for those who work on the monitor. Run each as python -m tools.<name>."""
