"""Joining a job: a rank's place, meeting through torch's store, and leaving at exit."""
