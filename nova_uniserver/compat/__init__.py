"""All that differs between Nova's releases.

The rest of the product is written for the newest. What an older one lacks is found by
looking at it, never by its number, and is made up for here.
"""
