// What outlives a reload. It belongs to the tab, and goes when the tab is closed.

const named = (name) => `inferry 1 ${location.pathname} ${name}`; // 1 is the version of what is stored

export function recall(name) {
  try {
    return JSON.parse(sessionStorage.getItem(named(name))) ?? undefined;
  } catch {
    return undefined; // the browser forbids storage
  }
}

/** Whether it was kept. A browser gives a tab about 5 MB. */
export function keep(name, value, replacer) {
  try {
    sessionStorage.setItem(named(name), JSON.stringify(value, replacer));
    return true;
  } catch {
    return false;
  }
}

export function forgetAll() {
  for (const name of Object.keys(sessionStorage)) {
    if (name.startsWith(named(""))) sessionStorage.removeItem(name);
  }
}
