"""What every op is built on: its description, the one way into it, plans and launching. It knows no particular op."""
