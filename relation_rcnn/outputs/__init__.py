"""What the commands write: run folders, files, pictures and the console."""
