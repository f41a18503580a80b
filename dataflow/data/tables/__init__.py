"""CSV files as pipes. Arrow parses the rows and converts the numbers, a block at a time.

`survey` reads the files through once. It has `layout` find each table, `records` give its rows as
text, `totals` tell a footer from the examples, and `columns` choose the tensors' types.
"""
