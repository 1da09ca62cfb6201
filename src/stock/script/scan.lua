-- On Redis Cluster: finds the slots of this primary that have due cleanup tasks or expired reservations.
-- ARGV[3] lists the key base of each slot. Returns 0-based indexes into that list.

-- One sidecar scans for all, so that the cost does not grow with the fleet.
local last_scan_key, min_interval = get_shard_key('surveyed'), tonumber(ARGV[2])
if math.abs(now - (tonumber(call('GET', last_scan_key)) or 0)) < min_interval then
  return {}
end
redis.pcall('SET', last_scan_key, now)

local due_indexes = {}
for index, slot_base in ipairs(unpack_values(ARGV[3])) do
  key_base = slot_base
  local cleanup_key, expiry_key = get_shard_key('chores'), get_shard_key('lapses')
  -- A slot that is being migrated returns an error, and the next scan covers it.
  local key_count = redis.pcall('EXISTS', cleanup_key, expiry_key)
  if key_count == 1 or key_count == 2 then
    for _, key in ipairs({ cleanup_key, expiry_key }) do
      local count = redis.pcall('ZCOUNT', key, '-inf', now)
      if type(count) == 'number' and count > 0 then
        due_indexes[#due_indexes + 1] = index - 1
        break
      end
    end
  end
end
return due_indexes
