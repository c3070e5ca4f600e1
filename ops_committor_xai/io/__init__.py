"""Shots, paths and CVs out of OPS files and tables, CVs back in, and our own files."""
