"""The lengths of the calendar's cycles."""

HOURS = 24  # in a day
WORKING_DAYS, WEEK, YEAR = 5, 7, 365.25  # days
MONTHS = 12  # in a year
MONTH, SHORTEST_MONTH, LONGEST_MONTH = YEAR / MONTHS, 28, 31  # days
