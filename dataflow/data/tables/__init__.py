"""CSV files as pipes. Arrow parses the rows and converts the numbers, a block at a time.

layout    finds the table in a file: its delimiter and its header
records   gives the rows below the header, as columns of text
columns   chooses a tensor's type for each column
totals    tells a last row of totals from an example
survey    reads the files through once, and makes the pipe
"""
