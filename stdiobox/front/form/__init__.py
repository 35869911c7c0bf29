"""The pages under `/creds/`, where people enter secrets."""
