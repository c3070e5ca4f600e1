"""Reading features and shot outcomes from text tables, spreadsheets and npz files."""
