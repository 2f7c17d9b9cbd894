"""Who is asking for records, and what that caller may do with them."""
