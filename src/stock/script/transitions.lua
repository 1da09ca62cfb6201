-- The operations that end a sale or a reservation: refund, confirm, cancel and expire. None checks the log's
-- limit: each sale or reservation adds at most two such entries, so the log stays bounded.

operation_loaders[#operation_loaders + 1] = function()
  local OUTCOME_RESTORED, OUTCOME_ALREADY_REFUNDED, OUTCOME_NO_SUCH_SALE = 1, 2, 3
  local LOG_OPERATIONS = {
    [STATE_APPLIED] = 'confirm', [STATE_REFUNDED] = 'refund', [STATE_CANCELLED] = 'cancel', [STATE_LAPSED] = 'lapse',
  }

  -- How many more reservations this batch may expire, so that sales can run between batches of a mass expiry.
  local expiry_budget = 500

  -- Returns an error reply unless `quantity` of the record's units can be sold, and the rest restored.
  local function check_confirm(item, record, quantity)
    if quantity > 0 and not item.remaining then
      return { item.corrupt and ReplyCode.StockCorrupt or ReplyCode.CartItemDeleted, item.id }
    end
    local on_hand = math.max(item.remaining or 0, 0) + item.reserved - item.shortfall
    return on_hand < quantity and { ReplyCode.Shortfall, item.id, quantity, on_hand, item.shortfall }
      or quantity < record[QUANTITY] and requests.check_restore(item, record[QUANTITY] - quantity)
  end

  -- Moves one item's record to `state`, and restores its units except for `sold_quantity`.
  local function transition_record(item, request_id, state, line_count, sold_quantity)
    local record = item.records[request_id]
    local quantity = record[QUANTITY]
    if record[STATE] == STATE_RESERVED then
      item.reserved, item.is_metadata_dirty = item.reserved - quantity, true
      close_reservation(item, request_id)
    end
    if quantity > 0 then
      local remaining = requests.release_units(item, record, quantity - (sold_quantity or 0))
      record[QUANTITY] = sold_quantity or quantity
      set_remaining(item, remaining, LOG_OPERATIONS[state], request_id, record[QUANTITY], record[BUYER], line_count)
    end
    requests.save_state(item, request_id, record, state)
  end

  -- Restores all that an applied or reserved request holds. Returns an error reply if it can't.
  local function restore_request(request, request_id, state)
    local open_items, line_count = {}, 0
    for _, item in ipairs(request.items) do
      local record = item.records[request_id]
      if record[STATE] <= STATE_RESERVED then
        local rejection = requests.check_restore(item, record[QUANTITY])
        if rejection then
          return rejection
        end
        open_items[#open_items + 1], line_count = item, line_count + math.min(record[QUANTITY], 1)
      end
    end
    for _, item in ipairs(open_items) do
      transition_record(item, request_id, state, line_count)
    end
    requests.retain_cart(request)
  end

  local function undo_request(item, request_id, state, options)
    local request, rejection = requests.find_named_request(item, request_id)
    local record = request and request.record
    -- A full refund must not pass for the replay of a partial one.
    rejection = rejection or record and options and select(2, requests.find_change(record[REFUND_IDS], options))
    if rejection then
      return rejection
    elseif not record then
      save_record(item, request_id, { KIND_UNSPECIFIED, STATE_BLOCKED, 0, 0, now })
      return { ReplyCode.Undone, OUTCOME_NO_SUCH_SALE, item.remaining }
    elseif record[STATE] == STATE_BLOCKED then
      return { ReplyCode.Undone, OUTCOME_NO_SUCH_SALE, item.remaining }
    elseif record[KIND] ~= KIND_RESERVATION and (record[KIND] ~= KIND_SALE or state == STATE_CANCELLED) then
      return { ReplyCode.WrongKind, state == STATE_CANCELLED and KIND_RESERVATION or KIND_SALE, record[KIND] }
    elseif record[STATE] == STATE_APPLIED and state == STATE_CANCELLED then
      return { ReplyCode.ReservationConfirmed }
    elseif record[STATE] > STATE_RESERVED then
      return { ReplyCode.Undone, OUTCOME_ALREADY_REFUNDED, item.remaining }
    end
    local is_expired = requests.get_state(request, request_id) == STATE_LAPSED
    return requests.check_locks(request, item, options)
      or restore_request(request, request_id, is_expired and STATE_LAPSED or state)
      or { ReplyCode.Undone, is_expired and OUTCOME_ALREADY_REFUNDED or OUTCOME_RESTORED, item.remaining }
  end

  function operations.refund(item, request_id, _, options)
    return undo_request(item, request_id, STATE_REFUNDED, options)
  end

  function operations.cancel(item, request_id, _, options)
    return undo_request(item, request_id, STATE_CANCELLED, options)
  end

  -- Whether a confirmed reservation sold exactly `lines`, or without `lines`, all that it reserved.
  local function is_same_confirmation(request, request_id, lines)
    if not lines then
      return not request.record[IS_PARTLY_CONFIRMED]
    end
    local quantities = requests.index_lines(lines)
    for id, record in pairs(requests.index_records(request, request_id)) do
      if record[QUANTITY] + (record[REFUNDED_QUANTITY] or 0) ~= (quantities[id] or 0) then
        return false
      end
    end
    for _, id in ipairs(request.ids) do
      quantities[id] = nil
    end
    return next(quantities) == nil
  end

  -- Sells `lines` of an open reservation, or all of it. Returns an error reply if it can't.
  local function confirm_request(request, request_id, lines)
    local rejection = lines and requests.check_quantities(request, request_id, lines)
      or not lines and request.missing_id and { ReplyCode.CartItemDeleted, request.missing_id }
    local quantities, sold_quantities, is_partial = lines and requests.index_lines(lines), {}, request.missing_id
    for i, item in ipairs(request.items) do
      local record = item.records[request_id]
      sold_quantities[i] = not lines and record[QUANTITY] or quantities[item.id] or 0
      is_partial = is_partial or sold_quantities[i] < record[QUANTITY]
      rejection = rejection or check_confirm(item, record, sold_quantities[i])
    end
    if rejection then
      return rejection
    end
    for i, item in ipairs(request.items) do
      if is_partial then
        requests.preserve_original(item.records[request_id])
        item.records[request_id][IS_PARTLY_CONFIRMED] = true
      end
      transition_record(item, request_id, STATE_APPLIED, #request.items, sold_quantities[i])
    end
    requests.retain_cart(request)
  end

  function operations.confirm(item, request_id, _, options)
    local request, rejection = requests.find_reservation(item, request_id)
    if rejection then
      return rejection
    end
    local state, lines = request.record[STATE], options and options.items
    if state == STATE_APPLIED then
      return is_same_confirmation(request, request_id, lines) and { ReplyCode.Applied, 1, 0, item.remaining }
        or { ReplyCode.ReservationConfirmed }
    elseif state ~= STATE_RESERVED then
      return { ReplyCode.SaleCancelled, state }
    end
    rejection = requests.check_locks(request, item, options)
    if not rejection and requests.get_state(request, request_id) == STATE_LAPSED then
      rejection = restore_request(request, request_id, STATE_LAPSED) or { ReplyCode.SaleCancelled, STATE_LAPSED }
    end
    return rejection or confirm_request(request, request_id, lines)
      or item.remaining or { ReplyCode.Applied, 0, 0, false }
  end

  -- Restores one item's expired reservations. Each item of a cart expires under its own lock.
  function operations.expire(item)
    if expiry_budget == 0 then
      return { ReplyCode.Incomplete }
    end
    local max_count = expiry_budget
    local request_ids = call('ZRANGEBYSCORE', get_item_key('ends', item.id), '-inf', now, 'LIMIT', 0, max_count)
    expiry_budget = expiry_budget - #request_ids
    if #request_ids > 0 then
      load_records(item, request_ids)
    end
    -- Makes the write-back reschedule the item, even if nothing has expired.
    item.closed_ids = item.closed_ids or {}
    for _, request_id in ipairs(request_ids) do
      local record = item.records[request_id]
      if record and record[STATE] == STATE_RESERVED then
        local rejection = requests.check_restore(item, record[QUANTITY])
        if rejection then
          return rejection
        end
        transition_record(item, request_id, STATE_LAPSED)
      else
        close_reservation(item, request_id)
      end
    end
    return #request_ids == max_count and { ReplyCode.Incomplete } or 0
  end
end
