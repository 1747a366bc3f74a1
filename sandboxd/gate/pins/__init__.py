"""Pins what each server offers, and withholds what changes."""
