"""What people read about runs: tables, statistics, charts and the HTML report."""
