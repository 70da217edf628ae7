"""The driver whose workers never wait for each other: one server, and those who push to it."""
