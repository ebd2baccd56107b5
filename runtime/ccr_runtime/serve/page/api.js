// The server's API. A photo is sent once and then named by its id, unless a replica does not hold it.

export async function get(path) {
  return checked(await fetch(path));
}

export async function post(path, photo, fields = {}) {
  const form = new FormData();
  for (const [name, value] of Object.entries(fields)) form.set(name, value);
  const byId = Boolean(photo.id);
  if (byId) form.set("photo_id", photo.id);
  else form.set("photo", photo.file);
  const response = await fetch(path, { method: "POST", body: form });
  return byId && response.status === 404 ? post(path, { file: photo.file }, fields) : checked(response);
}

async function checked(response) {
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({}));
  throw new Error(problem.detail ?? `the server answered ${response.status}`);
}
