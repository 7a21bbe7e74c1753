-- For wrk: as many clients as its argument says take turns.
local requests, turn, clients = {}, 0, 0

function init(args)
  clients = tonumber(args[1])
  for n = 0, clients - 1 do
    requests[n] = wrk.format(nil, nil, { ["X-Forwarded-For"] = string.format("10.0.%d.%d", n / 256, n % 256) })
  end
end

function request()
  turn = (turn + 7919) % clients
  return requests[turn]
end

function done(summary, latency)
  print(string.format('{"requests":%d,"rate":%f,"p50":%f,"p99":%f}', summary.requests,
    summary.requests / summary.duration * 1e6, latency:percentile(50) / 1000, latency:percentile(99) / 1000))
end
