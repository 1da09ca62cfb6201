-- Changes the items or the expiry time of an open reservation.
--
-- An item that an update removes keeps a cancelled record with IS_REMOVED. That record answers a replay of the
-- original request, and its ALIAS leads to the reservation's present items. The archived record of a deleted item
-- can't change, so the cart registry maps its cart and request id to the alias.

operation_loaders[#operation_loaders + 1] = function()
  -- Makes the aliases of one batch distinct.
  local alias_count = 0

  local function build_reply(item, ids, expires_at, is_replay)
    local reply = { ReplyCode.Updated, is_replay and 1 or 0, expires_at, item.remaining }
    for _, id in ipairs(ids) do
      if items[id].remaining then
        reply[#reply + 1], reply[#reply + 2] = id, items[id].remaining
      end
    end
    return reply
  end

  -- The quantity of `record` that is part of its buyer's count. It is 0 if the record is older than the limit.
  local function get_counted_quantity(item, record)
    return record and requests.is_counted(item, record) and record[QUANTITY] or 0
  end

  -- Checks all but the available quantity, for a line that grows to `quantity`. `record` is nil for a new line.
  local function check_increase(item, record, quantity, buyer)
    if is_rolled_back and call('SISMEMBER', get_shard_key('recounted'), item.id) == 0 then
      return { ReplyCode.RolledBack, item.id }
    elseif item.limit > 0 and not buyer then
      return { ReplyCode.BuyerRequired, item.id, item.limit }
    elseif item.limit > 0 then
      local bought = get_buyer_count(item, buyer)
      if bought - get_counted_quantity(item, record) + quantity > item.limit then
        return { ReplyCode.BuyerLimitReached, item.id, item.limit, bought }
      end
    end
    local increase = quantity - (record and record[QUANTITY] or 0)
    return item.reserved + increase > MAX_INTEGER and { ReplyCode.Overflow, item.id }
  end

  local function check_update(request, request_id, records, lines, quantities)
    local insufficient, alias, entry_count = nil, request.record[ALIAS], #lines / 2
    for i = 1, #lines, 2 do
      local item, quantity, record = items[lines[i]], lines[i + 1], records[lines[i]]
      local held_quantity, stored = record and record[QUANTITY] or 0, get_record(item, request_id)
      local is_other_request = stored and not record and not (stored[IS_REMOVED] and stored[ALIAS] == alias)
      local rejection = check_counter(item)
        or is_other_request
          and { ReplyCode.RequestIdReused, item.id, stored[KIND], stored[QUANTITY], stored[CART] and 1 or 0 }
        or quantity > held_quantity and check_increase(item, record, quantity, request.record[BUYER])
        or requests.check_restore(item, held_quantity - quantity)
      if rejection then
        return rejection
      elseif quantity > held_quantity and quantity - held_quantity > item.remaining then
        insufficient = insufficient or { ReplyCode.InsufficientStock }
        insufficient[#insufficient + 1] = (i - 1) / 2
        insufficient[#insufficient + 1] = math.max(item.remaining, 0) + held_quantity
      end
    end
    for _, item in ipairs(request.items) do
      if not quantities[item.id] then
        entry_count = entry_count + 1
        insufficient = requests.check_restore(item, records[item.id][QUANTITY]) or insufficient
      end
    end
    return insufficient or check_log_capacity(entry_count)
  end

  local function set_quantity(item, request_id, record, quantity, entry_count)
    local increase = quantity - record[QUANTITY]
    local remaining
    if increase <= 0 then
      remaining = requests.release_units(item, record, -increase)
    else
      remaining = item.remaining - increase
      if item.limit > 0 then
        add_buyer_count(item, record[BUYER], quantity - get_counted_quantity(item, record))
        record[EPOCH] = item.epoch
      end
    end
    item.reserved, item.is_metadata_dirty, record[QUANTITY] = item.reserved + increase, true, quantity
    set_remaining(item, remaining, 'update', request_id, quantity, record[BUYER], entry_count)
  end

  -- Returns the ids of the reservation's new items.
  local function apply_update(request, request_id, lines, quantities, expires_at, update_ids)
    local buyer, alias, removed_items = request.record[BUYER], request.record[ALIAS] or false, {}
    for _, item in ipairs(request.items) do
      removed_items[#removed_items + 1] = not quantities[item.id] and item or nil
    end
    if (removed_items[1] or request.missing_id) and not alias then
      alias_count = alias_count + 1
      alias = redis.sha1hex(pack(sidecar_id, batch_id, alias_count)):sub(1, 32)
    end
    if request.missing_id then
      save_cart_value(requests.get_alias_field(request.record[CART], request_id), { alias }, record_retention)
    end
    local entry_count, cart, ids = #lines / 2 + #removed_items, false, { lines[1] }
    if #lines > 2 then
      cart, ids = get_cart_digest(lines)
      save_cart_value(cart, ids, record_retention + expires_at - now)
    end
    if alias then
      save_cart_value(alias, ids, record_retention)
    end

    for _, id in ipairs(ids) do
      local item = items[id]
      local record = item.records[request_id] or { KIND_RESERVATION, STATE_RESERVED, 0, 0, now, buyer }
      requests.preserve_original(record)
      set_quantity(item, request_id, record, quantities[id], entry_count)
      record[CART], record[EXPIRES_AT], record[UPDATE_IDS] = cart, expires_at, update_ids
      record[ALIAS], record[IS_REMOVED] = alias, false
      requests.save_state(item, request_id, record, STATE_RESERVED)
    end
    for _, item in ipairs(removed_items) do
      local record = item.records[request_id]
      requests.preserve_original(record)
      set_quantity(item, request_id, record, 0, entry_count)
      record[CART], record[UPDATE_IDS], record[ALIAS], record[IS_REMOVED] = false, false, alias, true
      close_reservation(item, request_id)
      requests.save_state(item, request_id, record, STATE_CANCELLED)
    end
    return ids
  end

  local function list_lines(request, records)
    local lines = {}
    for _, id in ipairs(request.ids) do
      lines[#lines + 1], lines[#lines + 2] = id, records[id][QUANTITY]
    end
    return lines
  end

  function operations.update(item, request_id, _, options)
    options = options or {}
    local request, rejection = requests.find_reservation(item, request_id)
    if rejection then
      return rejection
    end
    local record, state = request.record, requests.get_state(request, request_id)
    local is_replay, conflict, entry = requests.find_change(record[UPDATE_IDS], options)
    local reply = state >= STATE_REFUNDED and { ReplyCode.SaleCancelled, state }
      or conflict
      or is_replay and build_reply(item, request.ids, record[EXPIRES_AT], true)
      or state == STATE_APPLIED and { ReplyCode.ReservationConfirmed }
      or requests.check_locks(request, item, options)
      or not options.items and request.missing_id and { ReplyCode.CartItemDeleted, request.missing_id }
    if reply then
      return reply
    end
    local records = requests.index_records(request, request_id)
    local lines = options.items or list_lines(request, records)
    local quantities = requests.index_lines(lines)
    rejection = check_update(request, request_id, records, lines, quantities)
    if rejection then
      return rejection
    end
    local expires_at = options.ttl and now + options.ttl or record[EXPIRES_AT]
    local max_length = requests.MAX_CHANGE_IDS * requests.CHANGE_ENTRY_LENGTH
    local update_ids = ((record[UPDATE_IDS] or '') .. entry):sub(-max_length)
    return build_reply(item, apply_update(request, request_id, lines, quantities, expires_at, update_ids), expires_at)
  end
end
