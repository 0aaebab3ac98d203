"""The paper's settings and its mean errors on its measured data (arXiv 1911.11523)."""

ANTENNA_COUNTS = (8, 16, 32, 64)
SAMPLE_COUNTS = (500, 1000, 5000, 10_000, 50_000, 100_000)
TRANSFER_TOPOLOGIES = ("URA", "ULA")

TABLE_I_MM = {
    "URA": dict(zip(ANTENNA_COUNTS, (230.08, 120.73, 85.19, 55.35), strict=True)),
    "ULA": dict(zip(ANTENNA_COUNTS, (244.80, 132.87, 77.87, 59.05), strict=True)),
    "DIS": dict(zip(ANTENNA_COUNTS, (197.62, 152.37, 130.64, 82.30), strict=True)),
}
TABLE_II_MM = dict(zip(SAMPLE_COUNTS, (253.5, 132.0, 60.90, 42.79, 27.89, 23.92), strict=True))
