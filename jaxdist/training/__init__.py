"""`fit`, and the data feeding and reporting behind it."""
