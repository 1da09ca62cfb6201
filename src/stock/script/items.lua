-- Items and their records: read once for a batch, changed in memory, and written back once.
-- A fragment of `BATCH` in mod.rs. The locals of the fragments before it are in scope.

-- The cart registry maps a cart's digest to its item ids. It is stored as an item with this id, which is invalid
-- in a request.
local CART_REGISTRY = ''

-- Calls a command with any number of arguments, single or in pairs, within the stack limit of `unpack`.
local function call_chunked(command, key, arguments)
  for first = 1, #arguments, 4000 do
    call(command, key, unpack(arguments, first, math.min(first + 3999, #arguments)))
  end
end

local items, loaded_items = {}, {}

local function load_items(ids)
  local keys = {}
  for i = 1, #ids do
    local metadata_key = get_item_key('item', ids[i])
    keys[2 * i - 1], keys[2 * i] = ids[i] == CART_REGISTRY and metadata_key or prefix .. ids[i], metadata_key
  end
  local values = call('MGET', unpack(keys))
  for i = 1, #ids do
    local id, counter = ids[i], values[2 * i - 1]
    local item = decode_metadata({
      id = id, remaining = false, stored_value = false, corrupt = false, is_metadata_dirty = false,
      records = {}, dirty_records = {}, retention = 0, has_older = false,
      reserved = 0, limit = 0, epoch = 0, shortfall = 0,
    }, values[2 * i])
    if id ~= CART_REGISTRY and counter then
      item.remaining = parse_counter(counter)
      item.stored_value, item.corrupt = item.remaining, not item.remaining
    elseif id ~= CART_REGISTRY then
      item.corrupt = call('EXISTS', keys[2 * i - 1]) == 1
    end
    item.had_reservations, item.had_records = item.reserved > 0, item.retention > 0
    items[id], loaded_items[#loaded_items + 1] = item, item
  end
end

local function get_item(id)
  if not items[id] then
    load_items({ id })
  end
  return items[id]
end

local function load_hash_records(hash, item, request_ids)
  local records, values = item.records, call('HMGET', get_item_key(hash, item.id), unpack(request_ids))
  for i = 1, #request_ids do
    if values[i] and not records[request_ids[i]] then
      records[request_ids[i]] = unpack_values(values[i])
    end
  end
end

-- A newer record hides an older one. `false` stands for a request id that has none.
local function load_records(item, request_ids)
  if item.had_reservations then
    load_hash_records('reservations', item, request_ids)
  end
  if item.had_records then
    load_hash_records('requests', item, request_ids)
  end
  if item.has_older then
    load_hash_records('older-requests', item, request_ids)
  end
  local records = item.records
  for i = 1, #request_ids do
    records[request_ids[i]] = records[request_ids[i]] or false
  end
end

local function get_record(item, request_id)
  if item.records[request_id] == nil then
    load_records(item, { request_id })
  end
  return item.records[request_id]
end

-- Retains the item's newer hash of records for at least `retention` milliseconds after its rotation.
local function extend_retention(item, retention)
  if item.retention < retention then
    item.needs_rotation = item.needs_rotation or (item.retention == 0 and not item.has_older)
    item.retention, item.is_metadata_dirty = retention, true
  end
end

local function save_record(item, request_id, record)
  item.records[request_id], item.dirty_records[request_id] = record, record
end

local function get_buyer_count(item, buyer)
  item.buyers = item.buyers or {}
  if not item.buyers[buyer] then
    local stored_value = not item.are_buyers_cleared and call('HGET', get_item_key('buyers', item.id), buyer)
    item.buyers[buyer] = tonumber(stored_value) or 0
  end
  return item.buyers[buyer]
end

local function add_buyer_count(item, buyer, quantity)
  -- An adjustment may already have freed the units that a refund frees.
  local count = math.max(get_buyer_count(item, buyer) + quantity, 0)
  item.buyers[buyer] = count
end

-- Stores a value in the cart registry for at least `retention` milliseconds.
local function save_cart_value(field, value, retention)
  local registry = get_item(CART_REGISTRY)
  save_record(registry, field, value)
  extend_retention(registry, retention)
  registry.needed_until = math.max(registry.needed_until or 0, now + retention)
end

-- Marks a reservation for removal from the item's open reservations.
local function close_reservation(item, request_id)
  item.closed_ids = item.closed_ids or {}
  item.closed_ids[#item.closed_ids + 1] = request_id
end

local function write_reservations(item, opened)
  local hash, expiries = get_item_key('reservations', item.id), get_item_key('ends', item.id)
  if item.closed_ids then
    call_chunked('HDEL', hash, item.closed_ids)
    call_chunked('ZREM', expiries, item.closed_ids)
  end
  if opened then
    call_chunked('HSET', hash, opened.records)
    call_chunked('ZADD', expiries, opened.expiries)
  end
  local first_expiry = call('ZRANGE', expiries, 0, 0, 'WITHSCORES')[2]
  if first_expiry then
    call('ZADD', get_shard_key('lapses'), first_expiry, item.id)
  else
    call('ZREM', get_shard_key('lapses'), item.id)
  end
end

local function write_records(item)
  local fields, count, opened = {}, 0, nil
  for request_id, record in pairs(item.dirty_records) do
    if record[STATE] == STATE_RESERVED then
      opened = opened or { records = {}, expiries = {} }
      local offset = #opened.expiries
      opened.records[offset + 1], opened.records[offset + 2] = request_id, pack(record)
      opened.expiries[offset + 1], opened.expiries[offset + 2] = record[EXPIRES_AT], request_id
    else
      fields[count + 1], fields[count + 2], count = request_id, pack(record), count + 2
    end
  end
  if count > 0 then
    extend_retention(item, record_retention)
    call_chunked('HSET', get_item_key('requests', item.id), fields)
  end
  if opened or item.closed_ids then
    write_reservations(item, opened)
  end
end

local function write_item(item)
  local id = item.id
  if item.remaining ~= item.stored_value then
    call('SET', prefix .. id, format_integer(item.remaining), 'KEEPTTL')
  end
  write_records(item)
  if item.are_buyers_cleared then
    call('UNLINK', get_item_key('buyers', id))
  end
  if item.buyers then
    for buyer, count in pairs(item.buyers) do
      if count > 0 then
        call('HSET', get_item_key('buyers', id), buyer, count)
      else
        call('HDEL', get_item_key('buyers', id), buyer)
      end
    end
  end
  if item.needed_until then
    -- The sweep only removes this member. Until then the schedule exists, which marks the prefix as in use.
    call('ZADD', get_shard_key('chores'), 'GT', item.needed_until, 'carts:')
  end
  if item.needs_rotation then
    call('ZADD', get_shard_key('chores'), now + record_retention, 'item:' .. id)
  end
  if item.is_metadata_dirty then
    write_metadata(item)
  end
end

