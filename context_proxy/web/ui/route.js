// The address bar holds the whole view: #/ is the overview, #/conversations?q=… the list, and #/c/<id>?request=… one.

const LIST_FILTERS = ["q", "tenant", "user"]; // after #/ too, these open the list

export function queryString(parameters, mayBeEmpty = () => false) {
  const given = Object.entries(parameters).filter(([name, value]) => value != null && (value !== "" || mayBeEmpty(name)));
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

/** To a conversation, or with no ID to the list. */
export const link = (id, parameters = {}) =>
  `#/${id ? `c/${encodeURIComponent(id)}` : "conversations"}${queryString(parameters)}`;

/** What tells a conversation from others with its ID. A user who is shown only as a hash cannot be asked for. */
export const whose = ({ tenant, user, shared }) => ({
  tenant,
  user: /^hash-[0-9a-f]{24}$/.test(user) ? null : user,
  nobody: user ? null : true,
  shared: shared || null,
});

function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text; // typed by hand, with a bare %
  }
}

export function currentRoute() {
  const [, list, id = "", query = ""] = location.hash.match(/^#\/(?:(conversations)|c\/([^?]*))?(?:\?(.*))?$/) ?? [];
  const parameters = Object.fromEntries(new URLSearchParams(query));
  const isOverview = !list && !id && !LIST_FILTERS.some((name) => name in parameters);
  return { id: decoded(id), parameters, isOverview };
}

/** Records a change that the view has already made, so that a refresh, a copied link or Back shows the same. */
export function remember(changes) {
  const { id, parameters, isOverview } = currentRoute();
  const changed = { ...parameters, ...changes };
  history.replaceState(null, "", isOverview ? `#/${queryString(changed)}` : link(id, changed));
  if (!id && !isOverview) latestList = location.hash;
}

let latestList = link("");

/** The page of the list that was shown last. */
export const listLink = () => latestList;
