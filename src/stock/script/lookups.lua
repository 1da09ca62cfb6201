-- The operations that read request records.

operation_loaders[#operation_loaders + 1] = function()
  -- How many more reservations this batch may list, which bounds its time and the size of its reply.
  local listing_budget = 1000

  function operations.lookup(item, request_id)
    local request = requests.find_request(item, request_id)
    if not request then
      return check_counter(item) or { ReplyCode.NoRecord }
    end
    local record = request.record
    local state = get_state(record)
    local updated_at = state == record[STATE] and record[UPDATED_AT] or record[EXPIRES_AT]
    local reply = { ReplyCode.Record, record[KIND], state, updated_at, record[EXPIRES_AT] or 0, record[BUYER] or '' }
    for _, line_item in ipairs(state == STATE_BLOCKED and {} or request.items) do
      local line_record = line_item.records[request_id]
      local refunded_quantity = line_record[REFUNDED_QUANTITY] or 0
      local quantity = line_record[QUANTITY] + refunded_quantity
      if quantity > 0 or not line_record[IS_PARTLY_CONFIRMED] then
        local count = #reply
        reply[count + 1], reply[count + 2] = line_item.id, quantity
        reply[count + 3] = state == STATE_REFUNDED and quantity or refunded_quantity
      end
    end
    return reply
  end

  -- Compares bytes, as a sorted set does. Lua's `>` depends on Redis's locale.
  local function is_greater(left, right)
    for i = 1, math.min(#left, #right) do
      if left:byte(i) ~= right:byte(i) then
        return left:byte(i) > right:byte(i)
      end
    end
    return #left > #right
  end

  -- Returns the rank of the first member of `key` after `score` and `member`, which may have been removed.
  local function find_next_rank(key, score, member)
    local low, high = call('ZCOUNT', key, '-inf', '(' .. score), call('ZCOUNT', key, '-inf', score)
    while low < high do
      local middle = math.floor((low + high) / 2)
      if is_greater(call('ZRANGE', key, middle, middle)[1], member) then
        high = middle
      else
        low = middle + 1
      end
    end
    return low
  end

  function operations.list_reservations(item, after_request_id, page_size, options)
    if not item.remaining then
      return check_counter(item)
    elseif listing_budget <= 0 then
      return { ReplyCode.Incomplete }
    end
    local key = get_item_key('ends', item.id)
    local first_rank = find_next_rank(key, format_integer(options.after_expiry), after_request_id)
    local request_ids = call('ZRANGE', key, first_rank, first_rank + page_size)
    local reply = { ReplyCode.Reservations, '' }
    if #request_ids > page_size then
      local last_id = request_ids[page_size]
      reply[2] = format_integer(tonumber(call('ZSCORE', key, last_id))) .. ':' .. last_id
      request_ids[page_size + 1] = nil
    end
    listing_budget = listing_budget - #request_ids
    if #request_ids > 0 then
      load_records(item, request_ids)
    end
    for _, request_id in ipairs(request_ids) do
      local record, count = item.records[request_id], #reply
      -- An earlier operation of this batch may have closed it.
      if record and record[STATE] == STATE_RESERVED then
        reply[count + 1], reply[count + 2] = request_id, record[QUANTITY]
        reply[count + 3], reply[count + 4] = record[BUYER] or '', record[EXPIRES_AT]
      end
    end
    return reply
  end
end
