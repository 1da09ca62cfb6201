-- The start of every script: key names, the time, and item metadata.
-- docs/storage.md describes this format, which users keep across releases.
-- luacheck: push ignore 211 (not every script uses every definition)

-- KEYS[1] is the prefix of the internal keys in this slot. No key of that name ever exists, so Redis Cluster
-- rejects the whole script while the slot is being migrated.
local key_base, prefix = KEYS[1], ARGV[1]
local call, pack, unpack_values = redis.call, cmsgpack.pack, cmsgpack.unpack

local function get_item_key(kind, id)
  return key_base .. kind .. ':' .. prefix .. id
end

local function get_shard_key(kind)
  return get_item_key(kind, '')
end

local time = call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

-- Far longer than a sidecar's resend window.
local BATCH_RETENTION_MS = 600000

-- retention: how long the newer hash of records must outlive its rotation, or 0 while there is none.
-- has_older: whether the older hash exists. epoch: incremented whenever the buyer counts are reset.
-- shortfall: how many of the reserved units do not exist; at most `reserved`.
local function decode_metadata(item, packed)
  if packed then
    item.retention, item.has_older, item.reserved, item.limit, item.epoch, item.shortfall = unpack_values(packed)
    item.shortfall = item.shortfall or 0
  else
    item.retention, item.has_older, item.reserved, item.limit, item.epoch, item.shortfall = 0, false, 0, 0, 0, 0
  end
  return item
end

local function write_metadata(item)
  if item.retention == 0 and not item.has_older and item.reserved == 0 and item.limit == 0 then
    call('DEL', get_item_key('item', item.id))
  else
    local packed = pack(item.retention, item.has_older, item.reserved, item.limit, item.epoch)
    call('SET', get_item_key('item', item.id), item.shortfall > 0 and packed .. pack(item.shortfall) or packed)
  end
end
-- luacheck: pop

