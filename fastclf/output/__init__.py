"""Text, files and progress bars: how anything leaves the process."""
