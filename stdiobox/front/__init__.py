"""Those who call in: the door, the form, jobs and the operations listener."""
