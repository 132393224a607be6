/** Lets the page paint and handle events. A timer would wait for 4 ms, and for a second in a hidden tab. */
export function nextTask() {
  return new Promise((resolve) => {
    if (globalThis.setImmediate) return void globalThis.setImmediate(resolve);
    const { port1, port2 } = new MessageChannel();
    port1.onmessage = () => resolve(port1.close());
    port2.postMessage(null);
  });
}
