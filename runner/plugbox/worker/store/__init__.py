"""The worker's one database: its tables, its connections and its migrations."""
