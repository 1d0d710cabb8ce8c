"""Whole jobs, from settings to a folder with its reports."""
