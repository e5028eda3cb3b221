// Filters names, and truncates long ones without hiding what distinguishes them.
import { createElement } from "./dom.js";

const LETTERS = { ß: "ss", æ: "ae", œ: "oe", ø: "o", ł: "l", đ: "d", ð: "d", þ: "th", ı: "i" }; // that do not decompose

const normalizeText = (text) =>
  text
    .normalize("NFKD")
    .toLowerCase()
    .replace(/\p{M}/gu, "")
    .replace(/[ßæœøłđðþı]/g, (letter) => LETTERS[letter]);

/** Whether a name holds every word of the query, in any order, case and accents aside. */
export function matchesFilter(name, query) {
  const text = normalizeText(name);
  return normalizeText(query)
    .split(/[\s_\-/\\.,]+/)
    .every((word) => text.includes(word));
}

function getCommonPrefixLength(a, b) {
  let length = 0;
  while (length < a.length && a[length] === b[length]) length++;
  return length;
}

const CONTEXT_LENGTH = 6; // characters kept before the first that differs

/** Create a one-line name element, split where `name` diverges from the most similar of `names`. */
export function createTruncatedName(name, names) {
  const prefixLength = names.reduce(
    (longest, other) => (other === name ? longest : Math.max(longest, getCommonPrefixLength(name, other))),
    0,
  );
  const head = [...name.slice(0, prefixLength)].slice(0, -CONTEXT_LENGTH).join("");
  const parts = [head, name.slice(head.length)].map((part) => createElement("span", {}, part));
  return createElement("span", { className: "name", title: name }, ...parts);
}
