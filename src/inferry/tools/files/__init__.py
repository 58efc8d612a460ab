"""Running a text task over every row of a file."""
