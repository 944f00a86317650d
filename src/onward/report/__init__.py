"""`onward report`: one page that compares runs."""
