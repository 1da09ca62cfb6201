-- Finds an earlier request, and has the steps that the operations on it share.
-- A fragment of `BATCH` in mod.rs. The locals of the fragments before it are in scope.

operation_loaders[#operation_loaders + 1] = function()
  -- An entry of UPDATE_IDS or REFUND_IDS is a digest of the id, followed by a digest of the call's arguments.
  local ID_DIGEST_LENGTH, ARGUMENT_DIGEST_LENGTH = 16, 8
  requests.CHANGE_ENTRY_LENGTH, requests.MAX_CHANGE_IDS = ID_DIGEST_LENGTH + ARGUMENT_DIGEST_LENGTH, 1000

  -- Returns the cart as a request (see `find_request`), or nil if its retention has ended.
  local function load_cart(item, request_id, digest)
    local ids = get_record(get_item(CART_REGISTRY), digest) or { item.id }
    local request = { ids = ids, items = {} }
    for _, id in ipairs(ids) do
      local record = get_record(get_item(id), request_id)
      if record and record[CART] == digest then
        request.items[#request.items + 1] = items[id]
        request.record = id == item.id and record or request.record or record
      else
        request.missing_id = id
      end
    end
    -- Items rotate their records at different times. Within the retention period only a deleted item can lack
    -- its record; afterwards the first missing record ends the whole cart.
    local record, is_complete = request.record, not request.missing_id and #ids > 1
    if record and (is_complete or record[STATE] == STATE_RESERVED or now <= record[UPDATED_AT] + record[RETENTION]) then
      return request
    end
  end

  local function load_request(item, request_id, record)
    if record[CART] then
      return load_cart(item, request_id, record[CART])
    end
    return { ids = { item.id }, items = { item }, record = record }
  end

  -- The cart registry maps the alias of a reservation that lost an item in an update to its present items.
  local function resolve_alias(request_id, alias)
    for _, id in ipairs(get_record(get_item(CART_REGISTRY), alias) or {}) do
      local record = get_record(get_item(id), request_id)
      if record and record[ALIAS] == alias and not record[IS_REMOVED] then
        return load_request(items[id], request_id, record)
      end
    end
  end

  -- The registry field that has the alias of a reservation whose cart had a deleted item at an update.
  function requests.get_alias_field(cart, request_id)
    return redis.sha1hex(pack('alias', cart, request_id))
  end

  local function load_archived_request(item, request_id, record)
    if record[IS_REMOVED] then
      return resolve_alias(request_id, record[ALIAS])
    elseif not record[CART] then
      return nil
    end
    local request = load_cart(item, request_id, record[CART])
    local aliases = not request
      and get_record(get_item(CART_REGISTRY), requests.get_alias_field(record[CART], request_id))
    return request or aliases and resolve_alias(request_id, aliases[1])
  end

  -- Returns nil, or a table of: `ids`, all the request's items; `items`, those that have a record of it;
  -- `record`, one of those records; `missing_id`, an item that has none.
  function requests.find_request(item, request_id)
    local record = get_record(item, request_id)
    if record and record[IS_REMOVED] then
      return resolve_alias(request_id, record[ALIAS])
    elseif record then
      return load_request(item, request_id, record)
    end
    for _, archive_id in ipairs(get_record(get_item(CART_REGISTRY), redis.sha1hex('deleted:' .. item.id)) or {}) do
      local packed = call('HGET', get_item_key('older-requests', archive_id), request_id)
      local request = packed and load_archived_request(item, request_id, unpack_values(packed))
      if request then
        return request
      end
    end
  end

  -- Returns the request or nil, and an error reply if `item` can't name it. A request that has other items can
  -- be named through an item that has no counter any more.
  function requests.find_named_request(item, request_id)
    local request = requests.find_request(item, request_id)
    local has_other_items = request and (request.record[CART] or request.ids[1] ~= item.id)
    return request, (item.corrupt or not has_other_items) and check_counter(item)
  end

  -- As `find_named_request`, for a request that must be a reservation or a blocked id.
  function requests.find_reservation(item, request_id)
    local request, rejection = requests.find_named_request(item, request_id)
    local record = request and request.record
    return request, rejection
      or not record and { ReplyCode.UnknownReservation }
      or record[KIND] ~= KIND_RESERVATION and record[STATE] ~= STATE_BLOCKED
        and { ReplyCode.WrongKind, KIND_RESERVATION, record[KIND] }
  end

  -- A cart's items expire one by one, and the first ends the whole cart.
  function requests.get_state(request, request_id)
    for _, item in ipairs(request.items) do
      if get_state(item.records[request_id]) == STATE_LAPSED then
        return STATE_LAPSED
      end
    end
    return request.record[STATE]
  end

  -- Converts a list of ids and quantities to a map.
  function requests.index_lines(lines)
    local quantities = {}
    for i = 1, #lines, 2 do
      quantities[lines[i]] = lines[i + 1]
    end
    return quantities
  end

  -- Maps the id of each of the request's items to its record.
  function requests.index_records(request, request_id)
    local records = {}
    for _, item in ipairs(request.items) do
      records[item.id] = item.records[request_id]
    end
    return records
  end

  -- The sidecar has the locks of `options.lines`, or else of `item`.
  function requests.check_locks(request, item, options)
    local locked = requests.index_lines(options and options.lines or { item.id, 0 })
    for _, id in ipairs(request.ids) do
      if not locked[id] then
        return { ReplyCode.CartLocksRequired, unpack(request.ids) }
      end
    end
  end

  -- Returns an error reply if `lines` has more of an item than the request holds.
  function requests.check_quantities(request, request_id, lines)
    local records = requests.index_records(request, request_id)
    for i = 1, #lines, 2 do
      local id, record = lines[i], records[lines[i]]
      local held_quantity = record and record[STATE] <= STATE_RESERVED and record[QUANTITY] or 0
      if lines[i + 1] > held_quantity then
        return check_counter(items[id]) or { ReplyCode.QuantityExceeded, id, lines[i + 1], held_quantity }
      end
    end
  end

  function requests.check_restore(item, quantity)
    return item.corrupt and check_counter(item)
      or (item.remaining or 0) + quantity > MAX_INTEGER and { ReplyCode.Overflow, item.id }
  end

  function requests.is_counted(item, record)
    return item.limit > 0 and record[EPOCH] == item.epoch
  end

  -- Frees `quantity` units of `record` from its buyer's count, and returns the counter's value with them.
  -- A counter that another program deleted stays deleted.
  function requests.release_units(item, record, quantity)
    if quantity > 0 and requests.is_counted(item, record) then
      add_buyer_count(item, record[BUYER], -quantity)
    end
    return offset_shortfall(item, quantity)
  end

  -- Saves what a replay is compared with, before the record's quantity or cart first changes. It also fills
  -- the unset fields, because a table with holes would be stored as a map.
  function requests.preserve_original(record)
    if not record[ORIGINAL_QUANTITY] then
      for field = BUYER, IS_PARTLY_CONFIRMED do
        record[field] = record[field] or false
      end
      record[ORIGINAL_QUANTITY], record[ORIGINAL_CART] = record[QUANTITY], record[CART]
    end
  end

  -- Saves a changed record, which starts a new retention period.
  function requests.save_state(item, request_id, record, state)
    record[STATE], record[UPDATED_AT], record[RETENTION] = state, now, record[CART] and record_retention
    save_record(item, request_id, record)
  end

  -- Retains a cart's list of items for as long as the records that `save_state` saved.
  function requests.retain_cart(request)
    if #request.ids > 1 then
      save_cart_value(request.record[CART], request.ids, record_retention)
    end
  end

  -- Looks up `options.change_id` in `entries`. Returns whether the call is a replay, an error reply if the id
  -- had other arguments, and the call's own entry. The entries are part of the request's records, so that none
  -- is forgotten while the request can still change.
  function requests.find_change(entries, options)
    if not options.change_id then
      return false, nil, ''
    end
    local id_digest = redis.sha1hex(options.change_id):sub(1, ID_DIGEST_LENGTH)
    local arguments = pack(options.items or false, options.ttl or false)
    local entry = id_digest .. redis.sha1hex(arguments):sub(1, ARGUMENT_DIGEST_LENGTH)
    local offset = entries and entries:find(id_digest, 1, true)
    local is_replay = offset and entries:sub(offset, offset + #entry - 1) == entry
    return is_replay, offset and not is_replay and { ReplyCode.ChangeIdReused }, entry
  end
end
