// Sends `fetch` through HTTPS_PROXY in versions of Node that do not support NODE_USE_ENV_PROXY.
// This script runs inside the sandbox and enforces nothing. It loads no module until `fetch` is called.
"use strict";

const DISPATCHER_KEY = Symbol.for("undici.globalDispatcher.1");
const nativeFetch = globalThis.fetch;

function openTunnel(host, port, proxy) {
  const target = host.includes(":") ? `[${host}]:${port}` : `${host}:${port}`;
  const credentials = Buffer.from(`${proxy.username}:${proxy.password}`).toString("base64");
  const headers = { host: target, "proxy-authorization": `Basic ${credentials}` };
  return new Promise((resolve, reject) => {
    require("node:http")
      .request({ host: proxy.hostname, port: proxy.port, method: "CONNECT", path: target, headers, agent: false })
      .on("error", reject)
      .on("connect", (response, socket) => {
        if (response.statusCode === 200) return resolve(socket);
        socket.destroy();
        reject(new Error(`the proxy responded to CONNECT with ${response.statusCode} ${response.statusMessage}`));
      })
      .end();
  });
}

async function openConnection({ hostname, protocol, port, servername }) {
  const net = require("node:net");
  const { once } = require("node:events");
  const host = hostname.replace(/^\[|\]$/g, "");
  const usesTls = protocol === "https:";
  port = Number(port) || (usesTls ? 443 : 80);
  let socket;
  if (!process.env.HTTPS_PROXY || (process.env.NO_PROXY ?? "").split(",").includes(host)) {
    await once((socket = net.connect({ host, port, autoSelectFamily: true })), "connect");
  } else {
    socket = await openTunnel(host, port, new URL(process.env.HTTPS_PROXY));
  }
  socket.setNoDelay(true);
  if (usesTls) {
    servername ||= net.isIP(host) ? undefined : host;
    socket = require("node:tls").connect({ socket, host, servername, ALPNProtocols: ["http/1.1"] });
    await once(socket, "secureConnect");
  }
  return socket;
}

if (nativeFetch && !process.allowedNodeEnvironmentFlags.has("--use-env-proxy")) {
  let isInitialized = false;
  globalThis.fetch = function fetch(input, init = undefined) {
    if (!isInitialized) {
      isInitialized = true;
      new Headers(); // Loads undici, Node's HTTP client, which creates the default dispatcher.
      const Agent = globalThis[DISPATCHER_KEY]?.constructor;
      // Replace only the default dispatcher, not a proxy agent or a mock that the program has installed.
      if (/^_?Agent$/.test(Agent?.name)) {
        const connectViaProxy = (options, callback) =>
          openConnection(options).then((socket) => callback(null, socket), callback);
        globalThis[DISPATCHER_KEY] = new Agent({ connect: connectViaProxy });
      }
    }
    return nativeFetch(input, init);
  };
}
