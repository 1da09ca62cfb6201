-- The operations that manage an item: restock, adjust, set, limit and delete.
-- A fragment of `BATCH` in mod.rs. The locals of the fragments before it are in scope.

operation_loaders[#operation_loaders + 1] = function()
  local BASIS_ON_HAND = 2
  -- Bounds a lookup through an item that is deleted and created repeatedly. A deletion adds up to 3 archives.
  local MAX_ARCHIVES = 48

  local function clear_buyer_counts(item)
    item.buyers, item.are_buyers_cleared, item.is_metadata_dirty = nil, true, true
  end

  -- Moves the request records out of a hash that also holds another prefix's cart registry.
  local function move_request_records(key, archive_key)
    local cursor = '0'
    repeat
      local page = call('HSCAN', key, cursor, 'COUNT', 1000)
      local fields = page[2]
      for i = 1, #fields, 2 do
        -- A registry value starts with a string, and a request record with its kind.
        if type(unpack_values(fields[i + 1])[KIND]) == 'number' then
          call('HSET', archive_key, fields[i], fields[i + 1])
          call('HDEL', key, fields[i])
        end
      end
      cursor = page[1]
    until cursor == '0'
  end

  -- Renames the item's record hashes to archives, through which a request that names this item still finds
  -- the other items of its cart. An archive is the older hash of an unused id, so the sweep frees it.
  local function archive_records(item, is_prefix)
    local id, index_field = item.id, redis.sha1hex('deleted:' .. item.id)
    local rotation_time = tonumber(call('ZSCORE', get_shard_key('chores'), 'item:' .. id)) or 0
    local last_expiry = tonumber(call('ZRANGE', get_item_key('ends', id), -1, -1, 'WITHSCORES')[2]) or 0
    -- A cart can be refunded for one retention period, and its refund is retained for another.
    local expires_at = math.max(now, rotation_time, last_expiry) + 2 * math.max(item.retention, record_retention)
    local old_index, index = get_record(get_item(CART_REGISTRY), index_field) or {}, {}
    for _, hash in ipairs({ 'reservations', 'requests', 'older-requests' }) do
      local key = get_item_key(hash, id)
      if call('EXISTS', key) == 1 then
        local archive_id = 'deleted:' .. redis.sha1hex(pack(key, sidecar_id, batch_id, old_index))
        if is_prefix then
          move_request_records(key, get_item_key('older-requests', archive_id))
        else
          call('RENAME', key, get_item_key('older-requests', archive_id))
        end
        call('ZADD', get_shard_key('chores'), expires_at, 'item:' .. archive_id)
        index[#index + 1] = archive_id
      end
    end
    if #index > 0 then
      for i = 1, math.min(#old_index, MAX_ARCHIVES - #index) do
        index[#index + 1] = old_index[i]
      end
      save_cart_value(index_field, index, expires_at - now)
    end
  end

  -- Removes the item's counter and all its state from Redis at once, so that the batch can create it again.
  local function clear_item(item)
    local id, registry = item.id, get_item(CART_REGISTRY)
    write_records(item)
    -- If the counter's key is another stock's prefix, the item shares its record hashes with that cart registry.
    local is_prefix = call('EXISTS', get_item_key('chores', id)) == 1
    if is_prefix or registry.retention > 0 or registry.has_older then
      archive_records(item, is_prefix)
    end
    call('UNLINK', prefix .. id, get_item_key('reservations', id), get_item_key('ends', id))
    call('ZREM', get_shard_key('lapses'), id)
    if not is_prefix then
      call('UNLINK', get_item_key('requests', id), get_item_key('older-requests', id))
      call('ZREM', get_shard_key('chores'), 'item:' .. id)
      item.retention, item.has_older, item.needs_rotation = 0, false, false
    end
    clear_buyer_counts(item)
    item.reserved, item.limit, item.epoch, item.shortfall = 0, 0, 0, 0
    item.remaining, item.stored_value, item.records, item.dirty_records, item.closed_ids = false, false, {}, {}, nil
    item.had_reservations, item.had_records = false, false
  end

  function operations.restock(item, request_id, quantity)
    return replay_item_write(item, request_id, KIND_RESTOCK, quantity)
      or check_counter(item)
      or item.remaining + item.reserved + quantity > MAX_INTEGER and { ReplyCode.Overflow, item.id }
      or check_log_capacity(1)
      or apply_item_write(item, request_id, KIND_RESTOCK, quantity, offset_shortfall(item, quantity), 'restock')
  end

  function operations.adjust(item, request_id, delta, options)
    local buyer, record = options and options.buyer or false, request_id ~= '' and get_record(item, request_id)
    local reply = record and (check_replay(item, record, KIND_ADJUSTMENT, delta, buyer, false)
        or { ReplyCode.Applied, 1, 0, record[REMAINING] })
      or check_counter(item)
      or delta < 0 and item.remaining + delta < 0 and { ReplyCode.InsufficientStock, 0, item.remaining }
      or delta > 0 and item.remaining + item.reserved + delta > MAX_INTEGER and { ReplyCode.Overflow, item.id }
      or check_log_capacity(1)
    if reply then
      return reply
    elseif buyer and delta > 0 and item.limit > 0 then
      add_buyer_count(item, buyer, -delta)
    end
    local remaining = delta > 0 and offset_shortfall(item, delta) or item.remaining + delta
    set_remaining(item, remaining, 'adjust', request_id, math.abs(delta), buyer, 1, options and options.reason)
    if request_id ~= '' then
      save_record(item, request_id, { KIND_ADJUSTMENT, STATE_APPLIED, delta, remaining, now, buyer })
    end
    return remaining
  end

  local function check_set(item, quantity, options)
    local expected = options.expected
    if not item.remaining then
      return (item.corrupt or expected) and check_counter(item)
    elseif expected and expected ~= item.remaining then
      return { ReplyCode.StockChanged, item.remaining }
    elseif not (expected or options.overwrite) then
      return { ReplyCode.StockExists, item.remaining }
    elseif not options.basis and (options.overwrite and item.reserved > 0 or item.shortfall > 0) then
      return { ReplyCode.OpenReservations, item.reserved }
    end
    return options.basis ~= BASIS_ON_HAND and item.reserved + quantity > MAX_INTEGER and { ReplyCode.Overflow, item.id }
  end

  function operations.set(item, request_id, quantity, options)
    options = options or {}
    local is_on_hand = options.basis == BASIS_ON_HAND
    -- Without a counter, any record belongs to an earlier item of this id.
    local reply = (item.remaining or item.corrupt)
      and replay_item_write(item, request_id, KIND_SET, quantity, is_on_hand)
      or check_set(item, quantity, options)
      or check_log_capacity(1)
    if reply then
      return reply
    elseif not item.remaining and (item.retention > 0 or item.has_older or item.reserved > 0 or item.limit > 0) then
      clear_item(item)
    end
    local available = is_on_hand and quantity - item.reserved or quantity
    local remaining, shortfall = math.max(available, 0), available < 0 and -available or 0
    if shortfall ~= item.shortfall then
      item.shortfall, item.is_metadata_dirty = shortfall, true
    end
    set_remaining(item, remaining, 'set', request_id, quantity)
    if request_id ~= '' then
      save_record(item, request_id, is_on_hand
        and { KIND_SET, STATE_APPLIED, quantity, remaining, now, false, false, false, false, false, shortfall }
        or { KIND_SET, STATE_APPLIED, quantity, remaining, now })
    end
    return { ReplyCode.Applied, 0, 0, remaining, shortfall }
  end

  function operations.limit(item, _, limit)
    if not item.remaining then
      return check_counter(item)
    elseif limit == 0 then
      clear_buyer_counts(item)
    elseif item.limit == 0 then
      item.epoch = item.epoch + 1
    end
    item.limit, item.is_metadata_dirty = limit, true
    return item.remaining
  end

  function operations.delete(item)
    local remaining = item.remaining
    local rejection = item.corrupt and check_counter(item) or remaining and check_log_capacity(1)
    if rejection then
      return rejection
    elseif remaining then
      set_remaining(item, false, 'delete', '', remaining)
    end
    clear_item(item)
    return remaining and 1 or 0
  end
end

