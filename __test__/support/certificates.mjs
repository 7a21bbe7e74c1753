// Certificates for the tests' own servers, made with OpenSSL's command.
import { execFileSync } from "node:child_process";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { writeFiles } from "./programs.mjs";
import { scratchFolder } from "./servers.mjs";

/**
 * Self-signed: `ca`, `stranger`, `localhost` and `twin`, which is named localhost too. Signed by `ca`: `server` and
 * `client` for 127.0.0.1, `named` for cache.example alone, and `old`, of version 1 where OpenSSL still makes that.
 */
export function certificates() {
  const leaf = (name) => `subjectAltName=${name}\nbasicConstraints=CA:FALSE`;
  const cwd = writeFiles(scratchFolder(), { ip: leaf("IP:127.0.0.1"), dns: leaf("DNS:cache.example") });
  const openssl = (line) => execFileSync("openssl", line.split(" "), { cwd, stdio: "pipe" });
  const request = (file, name = file) =>
    `req -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=${name} -keyout ${file}.key`;
  for (const [file, name] of [["ca"], ["stranger"], ["localhost"], ["twin", "localhost"]])
    openssl(`${request(file, name)} -x509 -days 2 -out ${file}.crt`);
  for (const [file, names] of [["server", "ip"], ["client", "ip"], ["named", "dns"], ["old"]]) {
    openssl(`${request(file)} -out ${file}.csr`);
    const sign = `x509 -req -days 2 -in ${file}.csr -CA ca.crt -CAkey ca.key -CAcreateserial -out ${file}.crt`;
    openssl(names ? `${sign} -extfile ${names}` : sign);
  }
  const path = (name) => join(cwd, name);
  /** Lines of redis.conf for a server that speaks only TLS. */
  const only = (name) => [
    ...["port 0", "tls-port $PORT", "tls-auth-clients no", `tls-ca-cert-file ${path("ca.crt")}`],
    ...[`tls-cert-file ${path(`${name}.crt`)}`, `tls-key-file ${path(`${name}.key`)}`],
  ];
  return { path, only, read: (name) => readFileSync(path(name)) };
}
