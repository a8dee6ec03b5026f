// Writing numbers.

const NO_VALUE = "–";

function formatNumber(value) {
  if (isMissing(value)) return NO_VALUE;
  const magnitude = Math.abs(value);
  if (magnitude > 0 && magnitude < 0.001) return value.toExponential(1);
  return String(Number(value.toPrecision(magnitude >= 1000 ? 6 : 3)));
}

const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const formatPercent = (share) => (isMissing(share) ? NO_VALUE : `${Math.round(share * 100)}%`);

function formatSigned(value, digits = 3) {
  const rounded = Number(value.toFixed(digits));
  return (rounded > 0 ? "+" : "") + rounded;
}
