import sys

totals = {}
with open(sys.argv[1]) as file:
    columns = next(file).strip().split(",")
    for line in file:
        row = dict(zip(columns, line.strip().split(",")))
        totals[row["customer"]] = totals.get(row["customer"], 0) + int(row["cents"])
for name in sorted(totals):
    print(f"{name}: {totals[name] / 100:.2f}")
