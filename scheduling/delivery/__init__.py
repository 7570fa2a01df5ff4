"""Who is owed which rows, and the credit and the chunks by which they get them."""
