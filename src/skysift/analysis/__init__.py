"""The analyses: each is a public function, and the passes that it runs."""
