package main

// Stock in MariaDB: a read, a payment and a write. This read-modify-write sequence needs a lock.

import (
	"context"
	"database/sql"
	"fmt"
	"net/http"
	"os"
	"syscall"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"
	pb "lockusher/v1"
)

const (
	product     = 1
	paymentTime = 200 * time.Millisecond
	fencedOff   = "fenced off\n"
)

func (s shop) buyWithoutLock(r *http.Request) (string, error) {
	return s.order(r, 0)
}

func (s shop) buy(r *http.Request) (string, error) {
	grant, err := s.locks.Acquire(r.Context(), &pb.AcquireRequest{
		Name: fmt.Sprint("product_", product),
		Wait: durationpb.New(30 * time.Second),
		Ttl:  durationpb.New(3 * time.Second),
	})
	if err != nil {
		return "", err
	}
	defer s.locks.Release(context.Background(), &pb.ReleaseRequest{LeaseId: grant.Lease.LeaseId})

	// Store the token before the read. Otherwise an earlier holder could write between this read and its write.
	token := grant.Lease.FencingToken
	claimed, err := matchedOneRow(s.db.Exec("UPDATE product SET fence = ? WHERE id = ? AND fence < ?", token, product, token))
	if !claimed {
		return fencedOff, err
	}
	return s.order(r, token)
}

// Writes only if the product's fence still equals token.
func (s shop) order(r *http.Request, token int64) (string, error) {
	var stock int
	err := s.db.QueryRow("SELECT stock FROM product WHERE id = ?", product).Scan(&stock)
	if err != nil || stock < 1 {
		return "sold out\n", err
	}
	if r.URL.Query().Has("freeze") {
		// Simulates a long garbage collection or a suspended machine between the read and the write.
		syscall.Kill(os.Getpid(), syscall.SIGSTOP)
	}
	time.Sleep(paymentTime)

	tx, err := s.db.Begin()
	if err != nil {
		return "", err
	}
	defer tx.Rollback()
	written, err := matchedOneRow(tx.Exec("UPDATE product SET stock = ? WHERE id = ? AND fence = ?", stock-1, product, token))
	if !written {
		return fencedOff, err
	}
	if _, err := tx.Exec("INSERT INTO `order` (product_id) VALUES (?)", product); err != nil {
		return "", err
	}
	return "ordered\n", tx.Commit()
}

func matchedOneRow(result sql.Result, err error) (bool, error) {
	if err != nil {
		return false, err
	}
	rows, err := result.RowsAffected()
	return rows == 1, err
}
