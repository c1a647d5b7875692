// A slide's regions as the server has them, the edits that it has not confirmed, and the undo stack.
// A region is {label, geometry}. An edit is {id, expected, replacement}, where null is no region.

const TIMEOUT_MS = 30_000, IDLE_POLL_MS = 1000, BUSY_POLL_MS = 150, MAX_UNDO_STEPS = 100;
const REJECTED_STATUSES = [400, 413, 422];

export class CorrectionStore {
  status = {regions: {}, classes: []};  // the last response to GET status
  model = null;  // {version, results} of the refitted model's map
  pendingEdits = [];
  failure = null;  // the error of the last attempt to reach the server, until one succeeds
  isRefitRequested = false;
  #pendingPrefix;
  #pendingKey;
  #wake = () => {};
  #isDirty = false;

  // `onChange` is called after every change of state, and `onReject` with a rejected edit's reason.
  constructor(url, slideKey, onChange, onReject) {
    Object.assign(this, {url, onChange, onReject, undoKey: `bach-jax/undo/${slideKey}`});
    this.undoStack = JSON.parse(sessionStorage.getItem(this.undoKey)) ?? [];
    this.#pendingPrefix = `bach-jax/unsaved/${slideKey}/`;
    this.#pendingKey = this.#pendingPrefix + crypto.randomUUID();
  }

  get regions() {
    const regions = new Map(Object.entries(this.status.regions));
    for (const {id, replacement} of this.pendingEdits) replacement ? regions.set(id, replacement) : regions.delete(id);
    return regions;
  }

  // GETs if there is no `body`. The error of a failed request has its `status`, if there was a response.
  async request(path, body, timeout = TIMEOUT_MS) {
    const options = body && {method: "POST", headers: {"Content-Type": "application/json"}, body: JSON.stringify(body)};
    const response = await fetch(`${this.url}/${path}`, {...options, signal: AbortSignal.timeout(timeout)});
    if (!response.ok) throw Object.assign(new Error(await response.text()), {status: response.status});
    return response.json();
  }

  edit(id, replacement) {
    const edit = {id, expected: this.regions.get(id) ?? null, replacement}, last = this.undoStack.at(-1);
    // Drawing a region and picking its class are one step.
    const isFirstClass = last?.id === id && !last.expected && !last.replacement.label && replacement;
    this.undoStack.push(isFirstClass ? {...this.undoStack.pop(), replacement} : edit);
    this.#submit(edit);
  }

  undo() {
    const {id, expected, replacement} = this.undoStack.pop();
    this.#submit({id, expected: replacement, replacement: expected, isUndo: true});
  }

  requestRefit() {
    this.isRefitRequested = true;
    this.refresh();
  }

  refresh() {
    this.#isDirty = true;
    this.onChange();
    this.#wake();
  }

  // One loop makes the requests in order, so that an old status never replaces a newer edit.
  async synchronizeForever() {
    this.#adoptUnsavedEdits();
    for (;;) {
      this.#isDirty = false;
      try {
        await this.#synchronize();
        this.failure = null;
      } catch (error) {
        this.failure = error;
      }
      this.#persist();
      this.onChange();
      if (this.#isDirty) continue;
      const {promise, resolve} = Promise.withResolvers();
      this.#wake = resolve;
      setTimeout(resolve, this.status.isBusy && !this.failure ? BUSY_POLL_MS : IDLE_POLL_MS);
      await promise;
    }
  }

  #submit(edit) {
    this.pendingEdits.push(edit);
    this.#persist();
    this.refresh();
  }

  async #synchronize() {
    while (this.pendingEdits.length) await this.#send(this.pendingEdits[0]);
    const isRefitRequested = this.isRefitRequested;
    if (isRefitRequested) await this.request("update", {});
    const {results, ...status} = await this.request(`status?version=${this.model?.version ?? ""}`);
    if (isRefitRequested) this.isRefitRequested = false;
    this.status = status;
    if (results || !status.version) this.model = results ? {version: status.version, results} : null;
  }

  async #send(edit) {
    try {
      await this.request("regions", edit);
      if (edit.replacement) this.status.regions[edit.id] = edit.replacement;
      else delete this.status.regions[edit.id];
      this.pendingEdits = this.pendingEdits.filter(other => other !== edit);
    } catch (error) {
      if (!REJECTED_STATUSES.includes(error.status)) throw error;
      // The queued edits of this region depend on the rejected one.
      const count = this.pendingEdits.filter(other => other.id === edit.id && !other.isUndo).length;
      this.pendingEdits = this.pendingEdits.filter(other => other.id !== edit.id);
      const rejectedSteps = count ? this.undoStack.filter(step => step.id === edit.id).slice(-count) : [];
      this.undoStack = this.undoStack.filter(step => !rejectedSteps.includes(step));
      this.onReject(error.message);
    }
  }

  // A restarted server has another token. Its pages on the same port share this localStorage.
  #persist() {
    this.undoStack = this.undoStack.slice(-MAX_UNDO_STEPS);
    try {
      if (!this.pendingEdits.length) localStorage.removeItem(this.#pendingKey);
      else if (this.failure) localStorage.setItem(this.#pendingKey, JSON.stringify(this.pendingEdits));
      sessionStorage.setItem(this.undoKey, JSON.stringify(this.undoStack));
      this.isStorageFull = false;
    } catch {
      this.isStorageFull = true;
    }
  }

  #adoptUnsavedEdits() {
    for (const key of Object.keys(localStorage).filter(key => key.startsWith(this.#pendingPrefix))) {
      this.pendingEdits.push(...JSON.parse(localStorage.getItem(key)));
      localStorage.setItem(this.#pendingKey, JSON.stringify(this.pendingEdits));
      localStorage.removeItem(key);
    }
    addEventListener("storage", ({key, newValue}) => {
      if (key === this.#pendingKey && newValue === null) this.pendingEdits = [];
    });
  }
}
