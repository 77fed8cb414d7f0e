"""The kernel that runs a whole recurrent layer in one launch, and the ways to spread it over a card."""
