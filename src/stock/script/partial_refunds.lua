-- Refunds part of a sale. It does not check the log's limit, because a sale has at most MAX_CHANGE_IDS of these.

operation_loaders[#operation_loaders + 1] = function()
  local OUTCOME_RESTORED, OUTCOME_ALREADY_REFUNDED = 1, 2

  local function check_refund(request, request_id, lines)
    local state = requests.get_state(request, request_id)
    if state == STATE_RESERVED then
      return { ReplyCode.UnknownSale, 1 }
    elseif state > STATE_REFUNDED then
      return { ReplyCode.SaleCancelled, state }
    end
    local rejection = requests.check_quantities(request, request_id, lines)
    for i = 1, #lines, 2 do
      rejection = rejection or requests.check_restore(items[lines[i]], lines[i + 1])
    end
    local refund_count = #(request.record[REFUND_IDS] or '') / requests.CHANGE_ENTRY_LENGTH
    return rejection or refund_count >= requests.MAX_CHANGE_IDS and { ReplyCode.RefundLimitReached, refund_count }
  end

  local function apply_refund(request, request_id, lines, refund_ids)
    local quantities, state = requests.index_lines(lines), STATE_REFUNDED
    for _, item in ipairs(request.items) do
      local record, quantity = item.records[request_id], quantities[item.id]
      requests.preserve_original(record)
      if quantity then
        record[QUANTITY] = record[QUANTITY] - quantity
        record[REFUNDED_QUANTITY] = (record[REFUNDED_QUANTITY] or 0) + quantity
        local remaining = requests.release_units(item, record, quantity)
        set_remaining(item, remaining, 'refund', request_id, quantity, record[BUYER], #lines / 2)
      end
      state = record[QUANTITY] > 0 and STATE_APPLIED or state
    end
    -- Every item's record is saved, so that the cart's records are all retained for another period.
    for _, item in ipairs(request.items) do
      item.records[request_id][REFUND_IDS] = refund_ids
      requests.save_state(item, request_id, item.records[request_id], state)
    end
    requests.retain_cart(request)
  end

  function operations.partial_refund(item, request_id, _, options)
    local request, rejection = requests.find_named_request(item, request_id)
    local record = request and request.record
    if rejection then
      return rejection
    elseif not record or record[STATE] == STATE_BLOCKED then
      return { ReplyCode.UnknownSale, 0 }
    elseif record[KIND] ~= KIND_SALE and record[KIND] ~= KIND_RESERVATION then
      return { ReplyCode.WrongKind, KIND_SALE, record[KIND] }
    end
    local is_replay, conflict, entry = requests.find_change(record[REFUND_IDS], options)
    local reply = conflict
      or is_replay and { ReplyCode.Undone, OUTCOME_ALREADY_REFUNDED, item.remaining }
      or requests.check_locks(request, item, options)
      or check_refund(request, request_id, options.items)
    if reply then
      return reply
    end
    apply_refund(request, request_id, options.items, (record[REFUND_IDS] or '') .. entry)
    return { ReplyCode.Undone, OUTCOME_RESTORED, item.remaining }
  end
end
