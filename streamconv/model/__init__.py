"""From named arrays and what their files say to one model of one family."""
