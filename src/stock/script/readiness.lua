-- The write of the readiness check: records this sidecar's --stock-lock.
-- Returns the error of a rejected write or false, and the differing --stock-lock of a live sidecar or false.

local stock_lock, counter_key = ARGV[2], ARGV[3]
local stock_locks_key = get_shard_key('stock-locks')

-- Each sidecar writes once a second, so an older field belongs to a stopped one.
local STOCK_LOCK_TTL_MS = 5000

local written = redis.pcall('HSET', stock_locks_key, stock_lock, now)
if type(written) == 'table' then
  return { written.err, false }
end
if counter_key then
  -- An empty SETRANGE changes nothing, but needs the ACL's permission to write the key.
  written = redis.pcall('SETRANGE', counter_key, 0, '')
  if type(written) == 'table' and not written.err:find('WRONGTYPE') then
    return { written.err, false }
  end
end

local fields, conflicting = call('HGETALL', stock_locks_key), false
for i = 1, #fields, 2 do
  if math.abs(now - fields[i + 1]) > STOCK_LOCK_TTL_MS then
    call('HDEL', stock_locks_key, fields[i])
  elseif fields[i] ~= stock_lock then
    conflicting = fields[i]
  end
end
return { false, conflicting }
