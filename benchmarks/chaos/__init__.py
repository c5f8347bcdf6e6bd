"""Random kills, stops and Postgres restarts among concurrent writers, then an audit of the rows."""
