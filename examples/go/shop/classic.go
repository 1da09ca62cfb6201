package main

// Stock in Redis: the classic service's endpoint, implemented as one DecrStock call with no client-side lock.

import (
	"context"
	"encoding/json"
	"fmt"
	"log"
	"net/http"
	"time"

	"github.com/google/uuid"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	pb "lockusher/v1"
)

// Returns the remaining stock, -2 for insufficient stock, or -1 for a failure.
func (s shop) decrByStock(r *http.Request) (string, error) {
	remaining, err := s.sell(r)
	switch {
	case err == nil:
		return fmt.Sprint(remaining), nil
	case status.Code(err) == codes.FailedPrecondition:
		return "-2", nil
	default:
		log.Printf("trace %q: %v", r.Header.Get("Trace"), err)
		return "-1", nil
	}
}

func (s shop) sell(r *http.Request) (int64, error) {
	var body struct {
		StockID any // Text or a number.
		DecrNum int64
	}
	decoder := json.NewDecoder(r.Body)
	decoder.UseNumber()
	if err := decoder.Decode(&body); err != nil {
		return 0, err
	}
	// Many sales may share a trace, so it can't be the request id.
	ctx := metadata.AppendToOutgoingContext(r.Context(), "trace", r.Header.Get("Trace"))
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	request := &pb.DecrStockRequest{StockId: fmt.Sprint(body.StockID), Quantity: body.DecrNum, RequestId: uuid.NewString()}
	for {
		sale, err := s.stock.DecrStock(ctx, request, grpc.WaitForReady(true))
		if status.Code(err) != codes.Unavailable {
			return sale.GetRemaining(), err
		}
		time.Sleep(200 * time.Millisecond)
	}
}
