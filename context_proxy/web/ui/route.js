// The address bar holds the whole view: #/?q=… is the list, and #/c/<id>?request=… a conversation.

export function queryString(parameters) {
  const given = Object.entries(parameters).filter(([, value]) => value != null && value !== "");
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

export const link = (id, parameters = {}) => `#/${id ? `c/${encodeURIComponent(id)}` : ""}${queryString(parameters)}`;

function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text; // typed by hand, with a bare %
  }
}

export function currentRoute() {
  const [, id = "", query = ""] = location.hash.match(/^#\/(?:c\/([^?]*))?(?:\?(.*))?$/) ?? [];
  return { id: decoded(id), parameters: Object.fromEntries(new URLSearchParams(query)) };
}

/** Records a change that the view has already made, so that a refresh or a copied link shows the same. */
export function remember(changes) {
  const { id, parameters } = currentRoute();
  history.replaceState(null, "", link(id, { ...parameters, ...changes }));
}
