-- The operations that sell, reserve and read stock. Every operation validates before it changes anything, and
-- returns an integer (usually `remaining`), or an array that starts with a code from reply_code.rs.
-- A fragment of `BATCH` in mod.rs. The locals of the fragments before it are in scope.

-- Redis runs the whole script body on each call, and each function definition allocates a closure. So the
-- operations that a sale does not need are defined by these functions, when a batch first names one.
local operation_loaders = {}
local lazy_metatable = {
  __index = function(functions, name)
    for i = 1, #operation_loaders do
      operation_loaders[i]()
    end
    return rawget(functions, name)
  end,
}

-- `requests` has the functions of requests.lua, which the operations on an earlier request share.
local operations, requests = setmetatable({}, lazy_metatable), setmetatable({}, lazy_metatable)

-- Returns an error reply if the item's counter is missing or corrupt.
local function check_counter(item)
  return not item.remaining and { item.corrupt and ReplyCode.StockCorrupt or ReplyCode.UnknownStock, item.id }
end

-- Returns the counter's value after `quantity` units are added, and reduces the shortfall with them first.
-- Units that another program added to the counter reduce it too. A negative counter is left as it is.
local function offset_shortfall(item, quantity)
  local offset = math.min(item.shortfall, quantity + math.max(item.remaining or 0, 0))
  if offset > 0 then
    item.shortfall, item.is_metadata_dirty = item.shortfall - offset, true
  end
  return item.remaining and item.remaining + quantity - offset
end

-- A reservation is expired from its expiry time on, even before its stock has been restored.
local function get_state(record)
  return record[STATE] == STATE_RESERVED and record[EXPIRES_AT] <= now and STATE_LAPSED or record[STATE]
end

-- Returns an error reply if this request cannot be handled as a replay of `record`. `current_record` has the
-- request's state, if an update removed `item` from it.
local function check_replay(item, record, kind, quantity, buyer, cart, current_record)
  local original_quantity, original_cart = record[QUANTITY], record[CART] or false
  if record[ORIGINAL_QUANTITY] then
    original_quantity, original_cart = record[ORIGINAL_QUANTITY], record[ORIGINAL_CART]
  end
  local is_same = record[KIND] == kind and original_quantity == quantity
    and (record[BUYER] or false) == buyer and original_cart == cart
  if not is_same and not (record[STATE] == STATE_BLOCKED and (kind == KIND_SALE or kind == KIND_RESERVATION)) then
    local shown_quantity = original_quantity == 0 and record[QUANTITY] or original_quantity
    return { ReplyCode.RequestIdReused, item.id, record[KIND], shown_quantity, original_cart and 1 or 0 }
  end
  local state = get_state(current_record or record)
  -- The states from STATE_REFUNDED on are refunded, cancelled, expired and blocked.
  return state >= STATE_REFUNDED and { ReplyCode.SaleCancelled, state }
end

local function replay_item_write(item, request_id, kind, quantity, is_on_hand)
  local record = request_id ~= '' and get_record(item, request_id)
  if record and record[KIND] == KIND_SET and (record[SHORTFALL] ~= nil) ~= (is_on_hand or false) then
    return { ReplyCode.RequestIdReused, item.id, KIND_SET, record[QUANTITY], 0 }
  end
  return record and (check_replay(item, record, kind, quantity, false, false)
    or { ReplyCode.Applied, 1, 0, record[REMAINING], record[SHORTFALL] })
end

local function apply_item_write(item, request_id, kind, quantity, remaining, operation)
  local rejection = check_log_capacity(1)
  if rejection then
    return rejection
  end
  set_remaining(item, remaining, operation, request_id, quantity)
  if request_id ~= '' then
    save_record(item, request_id, { kind, STATE_APPLIED, quantity, remaining, now })
  end
  return remaining
end

-- `lines` holds an id and a quantity for each item, in order of id.
local function replay_lines(lines, request_id, kind, buyer, cart)
  local first_record
  for i = 1, #lines, 2 do
    local item = items[lines[i]]
    local record = get_record(item, request_id)
    local request = record and record[IS_REMOVED] and requests.find_request(item, request_id)
    local current_record = request and request.record or record
    local rejection = record and check_replay(item, record, kind, lines[i + 1], buyer, cart, current_record)
    if rejection then
      return rejection
    end
    first_record = first_record or current_record
  end
  if not first_record then
    return nil
  end
  local reply = { ReplyCode.Applied, 1, first_record[EXPIRES_AT] or 0 }
  for i = 1, #lines, 2 do
    local item = items[lines[i]]
    local record = item.records[request_id]
    reply[#reply + 1] = record and record[REMAINING] or item.remaining or 0
  end
  return reply
end

local function check_lines(lines, buyer)
  local insufficient
  for i = 1, #lines, 2 do
    local item, quantity = items[lines[i]], lines[i + 1]
    if not item.remaining then
      return check_counter(item)
    elseif item.limit > 0 and not buyer then
      return { ReplyCode.BuyerRequired, item.id, item.limit }
    elseif item.limit > 0 and get_buyer_count(item, buyer) + quantity > item.limit then
      return { ReplyCode.BuyerLimitReached, item.id, item.limit, get_buyer_count(item, buyer) }
    elseif item.remaining < quantity then
      insufficient = insufficient or { ReplyCode.InsufficientStock }
      insufficient[#insufficient + 1], insufficient[#insufficient + 2] = (i - 1) / 2, item.remaining
    elseif item.reserved + quantity > MAX_INTEGER then
      return { ReplyCode.Overflow, item.id }
    end
  end
  return insufficient or check_log_capacity(#lines / 2)
end

-- A cart's records share one list of its items, which is keyed by its digest.
local function get_cart_digest(lines)
  local ids = {}
  for i = 1, #lines, 2 do
    ids[#ids + 1] = lines[i]
  end
  return redis.sha1hex(pack(ids)):sub(1, 32), ids
end

local function take_stock(kind, request_id, lines, buyer, ttl)
  local cart, ids = false, nil
  if #lines > 2 and request_id ~= '' then
    cart, ids = get_cart_digest(lines)
  end
  local reply = request_id ~= '' and replay_lines(lines, request_id, kind, buyer, cart)
    or check_lines(lines, buyer)
  if reply then
    return reply
  end
  local expires_at, retention = ttl and now + ttl or false, cart and record_retention
  local operation = expires_at and 'reserve' or 'sale'
  reply = { ReplyCode.Applied, 0, expires_at or 0 }
  for i = 1, #lines, 2 do
    local item, quantity = items[lines[i]], lines[i + 1]
    if expires_at then
      item.reserved, item.is_metadata_dirty = item.reserved + quantity, true
    end
    set_remaining(item, item.remaining - quantity, operation, request_id, quantity, buyer, #lines / 2)
    if item.limit > 0 then
      add_buyer_count(item, buyer, quantity)
    end
    if request_id ~= '' then
      local state, epoch = expires_at and STATE_RESERVED or STATE_APPLIED, item.limit > 0 and item.epoch
      save_record(item, request_id,
        { kind, state, quantity, item.remaining, now, buyer, epoch, cart, expires_at, retention })
    end
    reply[#reply + 1] = item.remaining
  end
  if cart then
    save_cart_value(cart, ids, record_retention + (ttl or 0))
  end
  return reply
end

function operations.sell(item, request_id, quantity, options)
  -- The fast path: one item, no buyer, and no earlier record.
  if not options and item.limit == 0 and item.remaining and not item.records[request_id] then
    if item.remaining < quantity then
      return { ReplyCode.InsufficientStock, 0, item.remaining }
    end
    return apply_item_write(item, request_id, KIND_SALE, quantity, item.remaining - quantity, 'sale')
  end
  local lines = options and options.lines or { item.id, quantity }
  return take_stock(KIND_SALE, request_id, lines, options and options.buyer or false)
end

function operations.reserve(item, request_id, quantity, options)
  local lines = options.lines or { item.id, quantity }
  return take_stock(KIND_RESERVATION, request_id, lines, options.buyer or false, options.ttl)
end

function operations.get(item)
  return check_counter(item)
    or { ReplyCode.Item, item.remaining, item.reserved, item.limit, is_logging and log_key or '', item.shortfall }
end
