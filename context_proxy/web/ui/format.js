// Numbers, money and times, as people read them.

const formatter = (options) => new Intl.NumberFormat("en-GB", options).format;
const moment = new Intl.DateTimeFormat("en-GB", { dateStyle: "medium", timeStyle: "short" });

export const number = formatter({});
export const percent = formatter({ style: "percent" });
export const compact = formatter({ notation: "compact", maximumSignificantDigits: 3 });
export const count = (amount, noun) => `${number(amount)} ${noun}${amount === 1 ? "" : "s"}`;
export const time = (seconds) => moment.format(seconds * 1000);
export const capital = (word) => word[0].toUpperCase() + word.slice(1);
export const range = (first, last) => (first === last ? number(first) : `${number(first)}–${number(last)}`);

/** The places after the point that show so many digits of an amount. */
export const placesFor = (amount, digits) => (amount ? Math.max(2, digits - 1 - Math.floor(Math.log10(Math.abs(amount)))) : 2);

export const dollars = (amount, places = placesFor(amount, 2)) =>
  `$${formatter({ minimumFractionDigits: places, maximumFractionDigits: places })(amount)}`;
