"""Steps for rows that vary in length."""
